"""What does the doctor find, and what does it cost?"""
