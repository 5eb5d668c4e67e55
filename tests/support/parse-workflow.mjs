// Prints what GitHub's own parser finds wrong in the workflows, or actions, that are named.
import { readFileSync } from "node:fs";
import { basename } from "node:path";
import { NoOperationTraceWriter, convertWorkflowTemplate, parseWorkflow } from "@actions/workflow-parser";
import { parseAction } from "@actions/workflow-parser/actions/action-parser";

async function check(name) {
  const isAction = /^action\.ya?ml$/.test(basename(name));
  const file = { name, content: readFileSync(name, "utf8") };
  const { context, value } = (isAction ? parseAction : parseWorkflow)(file, new NoOperationTraceWriter());
  if (value && !isAction) await convertWorkflowTemplate(context, value);
  for (const error of context.errors.getErrors()) console.log(error.message);
}

process.argv.slice(2).forEach(check);
