// Vercel's AI SDK with its default OpenAI provider, which names earlier replies by their ids.
// Usage: node ai_sdk.mjs BASE_URL PROMPT. It prints what each of two turns gave, whole and streamed.

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const [baseURL, prompt] = process.argv.slice(2);
const outcomes = [];
for (const run of [generateText, streamText]) {
  const outcome = { texts: [], inputs: [], references: 0 };
  const counting = (url, request) => {
    outcome.references += JSON.parse(request.body).input.filter((item) => item.type === "item_reference").length;
    return fetch(url, request);
  };
  const model = createOpenAI({ baseURL, apiKey: "none", fetch: counting })("any");
  const weather = tool({
    inputSchema: jsonSchema({ type: "object", properties: { city: { type: "string" } } }),
    execute: (input) => (outcome.inputs.push(input), "wet"),
  });
  const messages = [];
  for (const content of [prompt, "And tomorrow?"]) {
    messages.push({ role: "user", content });
    const result = await run({ model, messages, tools: { weather }, stopWhen: stepCountIs(3), maxRetries: 0 });
    outcome.texts.push(await result.text);
    messages.push(...(await result.response).messages);
  }
  outcomes.push(outcome);
}
console.log(JSON.stringify(outcomes));
