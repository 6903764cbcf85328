"""What only an imported trace needs."""
