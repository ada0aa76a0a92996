"""What every judge shares: measures, limits, tolerance rules, traits of ops and the verdict."""
