"""The dashboard and its API. `process` runs them, `guard` admits requests, and `app` joins the rest."""
