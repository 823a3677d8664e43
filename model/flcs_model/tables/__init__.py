"""The paper's Tables 1 to 4 and its picture grids, for any folder of images."""
