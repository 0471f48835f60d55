"""The layers that estimate optical flow."""
