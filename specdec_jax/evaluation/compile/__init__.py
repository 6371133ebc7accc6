"""`specdec compile`: a job's programs, compiled for devices that are not here."""
