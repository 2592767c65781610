"""Fields, products and jobs: their storage, their live map and their diary."""
