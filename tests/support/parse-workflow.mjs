// Prints what GitHub's own parser finds wrong in the workflows, or actions, that are named.
import { readFileSync } from "node:fs";
import { basename } from "node:path";
import { FeatureFlags } from "@actions/expressions/features";
import { NoOperationTraceWriter, convertWorkflowTemplate, parseWorkflow } from "@actions/workflow-parser";
import { parseAction } from "@actions/workflow-parser/actions/action-parser";
import { TemplateContext, TemplateValidationErrors } from "@actions/workflow-parser/templates/template-context";
import { getWorkflowSchema } from "@actions/workflow-parser/workflows/workflow-schema";

const featureFlags = new FeatureFlags({ allowBackgroundSteps: true });

function workflowContext() {
  const context = new TemplateContext(new TemplateValidationErrors(), getWorkflowSchema(), new NoOperationTraceWriter());
  context.state.featureFlags = featureFlags;
  return context;
}

async function check(name) {
  const isAction = /^action\.ya?ml$/.test(basename(name));
  const file = { name, content: readFileSync(name, "utf8") };
  const { context, value } = isAction ? parseAction(file, new NoOperationTraceWriter()) : parseWorkflow(file, workflowContext());
  if (value && !isAction) await convertWorkflowTemplate(context, value, undefined, { featureFlags });
  for (const error of context.errors.getErrors()) console.log(error.message);
}

process.argv.slice(2).forEach(check);
