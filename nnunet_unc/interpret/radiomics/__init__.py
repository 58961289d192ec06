"""PyRadiomics' default features, for all lesions of an image at once. There is one module for each family."""
