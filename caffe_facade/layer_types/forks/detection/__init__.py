"""The layers of SSD, of the R-CNN family and of YOLO."""
