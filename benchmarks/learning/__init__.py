"""Does it learn as fp32 does?"""
