import sys

from caffe_facade.cli import main

sys.exit(main())
