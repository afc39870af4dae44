"""What the two torchsparse interfaces share."""
