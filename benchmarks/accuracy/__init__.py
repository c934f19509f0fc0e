"""How far is a model's output from fp32's?"""
