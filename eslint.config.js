import { readdirSync, readFileSync } from "node:fs";

import js from "@eslint/js";
import { Linter } from "eslint";
import globals from "globals";

const TEMPLATES = "nnunet_unc/report/templates";
/** For each page, how the paths of its scripts begin. */
const PAGES = [["review/"], ["audit/", "review/viewer/", "review/dom.js", "review/keys.js", "review/panes/table.js"]];

/** Return the global names that a script declares, and those that it takes from elsewhere. */
function globalNames(path) {
  const linter = new Linter();
  const text = readFileSync(new URL(path, import.meta.url), "utf8");
  const messages = linter.verify(text, { languageOptions: { sourceType: "script" } });
  if (messages.some(message => message.fatal)) return { path, declares: [], takes: [] }; // reported when it is linted
  const scope = linter.getSourceCode().scopeManager.globalScope;
  const declares = scope.variables.filter(variable => variable.defs.length).map(variable => variable.name);
  const takes = scope.through.map(reference => reference.identifier.name);
  return { path, declares, takes };
}

/** Counts the given top-level names as used, as an `exported` comment would. */
const markUsed = {
  meta: { schema: [{ type: "array" }] },
  create: ({ options: [names], sourceCode }) => ({
    Program: () => names.forEach(name => sourceCode.markVariableAsUsed(name)),
  }),
};

/**
 * The scripts of one page share a global scope, but ESLint sees one file at a time. So each is told what the others
 * declare and use: a name is undefined if no script declares it, and unused if no script uses it.
 */
function scriptsOfPages(folder, pages) {
  const paths = readdirSync(new URL(folder, import.meta.url), { recursive: true });
  const names = paths.filter(path => path.endsWith(".js")).map(path => path.replaceAll("\\", "/"));
  const scripts = names.map(name => globalNames(`${folder}/${name}`));
  const isOn = (page, { path }) => page.some(start => path.startsWith(`${folder}/${start}`));
  return scripts.map(script => {
    const ownPages = pages.filter(page => isOn(page, script));
    const others = scripts.filter(other => other !== script && ownPages.some(page => isOn(page, other)));
    const shared = Object.fromEntries(others.flatMap(other => other.declares).map(name => [name, "readonly"]));
    return {
      files: [script.path],
      languageOptions: { sourceType: "script", globals: { ...globals.browser, ...shared } },
      plugins: { page: { rules: { "mark-used": markUsed } } },
      rules: { "page/mark-used": ["error", others.flatMap(other => other.takes)], strict: ["error", "global"] },
    };
  });
}

export default [
  { ignores: [".venv/", ".cache/", "site/", "dist/", "nnunet-unc-demo/"] },
  js.configs.recommended,
  {
    linterOptions: { noInlineConfig: true },
    rules: {
      eqeqeq: "error",
      "no-var": "error",
      "one-var": ["error", "never"],
      "prefer-const": "error",
      "no-restricted-syntax": [
        "error",
        {
          selector: "CallExpression[callee.property.name='assign'][arguments.0.type='ThisExpression']",
          message: "Assign each field by itself, so that tsc knows it.",
        },
      ],
    },
  },
  { files: ["eslint.config.js"], languageOptions: { globals: globals.nodeBuiltin } },
  ...scriptsOfPages(TEMPLATES, PAGES),
];
