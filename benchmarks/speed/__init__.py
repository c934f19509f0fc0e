"""How fast is a step, a kernel or a command?"""
