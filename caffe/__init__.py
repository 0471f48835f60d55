"""`import caffe` gives `caffe_facade` itself."""

from caffe_facade.alias import bind_caffe

bind_caffe()
