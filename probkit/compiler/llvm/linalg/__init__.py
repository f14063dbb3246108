"""Native routines for the factorisations and solves of real matrices."""
