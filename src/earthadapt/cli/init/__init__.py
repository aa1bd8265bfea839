"""`earthadapt init`: a first study of the user's plots."""
