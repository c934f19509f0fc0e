"""Weight and moment formats, and the steps over them."""
