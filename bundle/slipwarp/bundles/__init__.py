"""What the configs need in order to run under `monai.bundle`, from a checkout or as a downloaded bundle."""
