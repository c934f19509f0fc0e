"""What `unet` and `video` share: a frozen text encoder, an autoencoder, and a denoiser that learns between them."""
