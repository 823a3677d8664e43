"""The dashboard and its API. `process` runs them for `listen`, `guard` admits requests, `app` joins the rest."""
