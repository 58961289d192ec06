"""Where lesions lie: the registration to a template, and the structures of an atlas."""
