"""What does Python cost, on a model so narrow that arithmetic is nothing? A GPU sees most models that way."""
