"""Long, seeded runs that try to break a store's guarantees. The tests run a short version of each."""
