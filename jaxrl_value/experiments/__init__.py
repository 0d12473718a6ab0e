"""What a sweep asks for, and what makes two experiments the same."""
