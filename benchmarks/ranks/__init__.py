"""What do several ranks cost, and do they agree with one process?"""
