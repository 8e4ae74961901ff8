"""Labels on rasters: which ground is labelled, which is held out, and its cutting into images."""
