"""Three back ends with one interface. `twins` is plain torch: the others extend it, and are tested against it."""
