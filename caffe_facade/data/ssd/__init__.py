"""Images with boxes around their objects, as the SSD fork stores and augments them."""
