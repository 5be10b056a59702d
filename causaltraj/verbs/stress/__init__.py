"""What breaks a policy first?"""
