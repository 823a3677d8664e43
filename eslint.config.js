// The dashboard's scripts are held to the same standard as the Python: no dead code, and small parts.

import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: { ecmaVersion: 2023, globals: { ...globals.browser, Plotly: "readonly" } },
    rules: {
      complexity: ["error", 16],
      eqeqeq: "error",
      "max-len": ["error", 120],
      "max-lines": ["error", 250],
      "max-lines-per-function": ["error", 40],
      "no-restricted-properties": ["error", { property: "innerHTML", message: "Users' text must stay text." }],
      "no-sequences": "error",
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": "error",
    },
  },
];
