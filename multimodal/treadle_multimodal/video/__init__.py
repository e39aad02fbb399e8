"""Videos and animations, as chosen frames with their times."""
