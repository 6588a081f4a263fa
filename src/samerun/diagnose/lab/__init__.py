"""What all diagnoses share: starting the user's command again and again, without harm to their files."""
