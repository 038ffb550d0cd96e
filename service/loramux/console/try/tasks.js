// Each task: its form, its request over REST and gRPC, and how its answer is drawn.
//
// `inputs` and `options` are fields, whose values arrive by name. An empty option is undefined, so JSON drops it.
// A model must serve `needs`, or else `id`, and pass `fits` if there is one.
// `rest` gives the body, and `grpc` the message without its `model`. A task has `draw`, or else `stream`.

import { bars } from "../widgets.js";
import { candidates, entities, extracts, passage, vectors } from "./answers.js";

const text = (value, more) => ({ name: "text", label: "Text", type: "text", value, ...more });
const secondText = (value, more) => text(value, { name: "second", label: "Second text", rows: 1, ...more });
const number = (name, label, more) => ({ name, label, type: "number", min: 1, placeholder: "default", ...more });
const topK = (label, value) => number("top_k", label, { value, max: 1000 });
const newTokens = number("max_new_tokens", "New tokens", { value: 64 });
const truncation = { name: "truncation", label: "Truncate long text", type: "check" };
const strategyOf = (truncation) => truncation && "TRUNCATION_LONGEST_FIRST";
const sampling = [
  newTokens,
  number("temperature", "Temperature", { value: 0, min: 0, max: 1000, step: "any" }),
  number("seed", "Seed", { min: 0, max: Number.MAX_SAFE_INTEGER, placeholder: "random" }),
  number("truncate", "Truncate to", { placeholder: "all tokens" }),
];

const ARTICLE =
  "The library on Mill Street reopened on Monday after two years of repairs. The roof has been replaced, and " +
  "the reading room now has forty more seats. The council expects twice as many visitors as before.";

const TOOL_EXAMPLE = '[{"type": "function", "function": {"name": "get_time", "parameters": {}}}]';

function toolMessage(tool) {
  const { name, description, parameters } = tool?.function ?? {};
  return { name, description, parameters: JSON.stringify(parameters) };
}

export const TASKS = [
  {
    id: "fill-mask",
    title: "Fill a mask",
    summary: "Predicts the word behind each [MASK].",
    inputs: [text("Paris is the [MASK] of France.")],
    options: [topK("Candidates", 5), truncation],
    rest: ({ text, ...parameters }) => ({ inputs: text, parameters }),
    rpc: "FillMask",
    grpc: ({ text, ...parameters }) => ({ texts: [text], ...parameters }),
    draw: candidates,
  },
  {
    id: "text-classification",
    title: "Classify text",
    summary: "Labels a whole text, or a pair of texts.",
    inputs: [text("My new card still has not arrived."), secondText("", { optional: true })],
    options: [topK("Labels", 5), truncation],
    rest: ({ text, second, ...parameters }) => ({ inputs: second ? { text, text_pair: second } : text, parameters }),
    rpc: "Classify",
    grpc: ({ text, second, top_k, truncation }) => ({
      texts: [text],
      text_pairs: second && [second],
      top_k,
      truncation: strategyOf(truncation),
    }),
    draw: ([labels]) => bars(labels),
  },
  {
    id: "token-classification",
    title: "Tag entities",
    summary: "Labels spans of a text, such as names or parts of speech.",
    inputs: [text("Ada Lovelace met Charles Babbage in London, long before IBM opened an office in Paris.")],
    options: [
      {
        name: "strategy",
        label: "Aggregation",
        type: "choice",
        choices: ["first", "simple", "average", "max", "none"],
      },
    ],
    rest: ({ text, strategy }) => ({ inputs: text, parameters: { aggregation_strategy: strategy } }),
    rpc: "TagTokens",
    grpc: ({ text, strategy }) => ({
      texts: [text],
      aggregation_strategy: `AGGREGATION_STRATEGY_${strategy.toUpperCase()}`,
    }),
    draw: (found, { text }) => entities(found, text),
  },
  {
    id: "text-generation",
    title: "Generate text",
    summary: "Continues a prompt. Temperature 0 always takes the likeliest token.",
    inputs: [text("Once upon a time", { label: "Prompt" })],
    options: sampling,
    rest: ({ text, ...parameters }) => ({ inputs: text, parameters, stream: true }),
    rpc: "GenerateStream",
    grpc: ({ text, max_new_tokens, ...parameters }) => ({ prompt: text, max_new_tokens, parameters }),
    stream: {
      opening: ({ text }) => text,
      read: (event) => ({ text: event.token.text, isToken: true, finish: event.details?.finish_reason }),
      python: 'event["token"]["text"]',
    },
  },
  {
    id: "chat",
    needs: "text-generation",
    title: "Chat",
    summary: "Answers one message, through the model's chat template and the OpenAI route.",
    inputs: [
      text("What is a lighthouse for?", { label: "Message" }),
      { name: "tools", label: "Tools", type: "json", placeholder: `Optional, as OpenAI's JSON: ${TOOL_EXAMPLE}` },
    ],
    options: [
      ...sampling,
      { name: "must_call", label: "Must call a tool", type: "check" },
      { name: "no_thinking", label: "No thinking", type: "check" },
    ],
    path: "v1/chat/completions",
    rest: ({ text, max_new_tokens, must_call, no_thinking, ...rest }, model) => ({
      model,
      messages: [{ role: "user", content: text }],
      max_tokens: max_new_tokens,
      ...rest,
      tool_choice: must_call && "required",
      reasoning_effort: no_thinking && "none",
      stream: true,
    }),
    rpc: "GenerateStream",
    grpc: ({ text, max_new_tokens, tools, must_call, no_thinking, ...parameters }) => ({
      chat: (tools || must_call || no_thinking) && {
        tools: Array.isArray(tools) ? tools.map(toolMessage) : undefined,
        tool_choice: must_call && "TOOL_CHOICE_REQUIRED",
        reasoning_effort: no_thinking && "none",
      },
      messages: [{ role: "user", content: text }],
      max_new_tokens,
      // The OpenAI route samples when it is given no temperature, and gRPC has to be told to.
      parameters: { ...parameters, do_sample: parameters.temperature === undefined || undefined },
    }),
    stream: {
      opening: () => "",
      read: ({ choices: [{ delta, finish_reason }] }) => ({
        text: delta.content,
        thinking: delta.reasoning_content,
        calls: delta.tool_calls,
        isToken: !delta.role,
        finish: finish_reason,
      }),
      python: 'event["choices"][0]["delta"]["content"]',
    },
  },
  {
    id: "question-answering",
    title: "Answer a question",
    summary: "Finds the answer in a passage.",
    inputs: [
      text("When did the library reopen?", { name: "question", label: "Question", rows: 1 }),
      text(ARTICLE, { name: "context", label: "Passage" }),
    ],
    options: [topK("Answers", 3)],
    rest: ({ question, context, top_k }) => ({ inputs: { question, context }, parameters: { top_k } }),
    rpc: "AnswerQuestions",
    grpc: ({ question, context, top_k }) => ({ texts: [question], contexts: [context], top_k }),
    draw: (answer, { context }) => extracts(answer, context),
  },
  {
    id: "zero-shot-classification",
    title: "Zero-shot labels",
    summary: "Scores labels of your own, with a model that was trained on entailment.",
    inputs: [
      text("The train was two hours late and nobody told us why."),
      { name: "candidate_labels", label: "Labels, one a line", type: "lines", value: "travel\ncooking\nsport" },
    ],
    options: [{ name: "multi_label", label: "Several may apply", type: "check" }, truncation],
    rest: ({ text, ...parameters }) => ({ inputs: text, parameters }),
    rpc: "ClassifyZeroShot",
    grpc: ({ text, ...parameters }) => ({ texts: [text], ...parameters }),
    draw: bars,
  },
  {
    id: "summarization",
    title: "Summarize",
    summary: "Shortens a text, with an encoder-decoder such as T5 or BART.",
    inputs: [text(ARTICLE)],
    options: [{ ...newTokens, value: undefined }, truncation],
    rest: ({ text, truncation, ...generate_parameters }) => ({
      inputs: text,
      parameters: { generate_parameters, truncation },
    }),
    rpc: "Summarize",
    grpc: ({ text, ...parameters }) => ({ texts: [text], ...parameters }),
    draw: ([result]) => passage(result.summary_text),
  },
  {
    id: "translation",
    title: "Translate",
    summary: "Translates a text, with an encoder-decoder such as T5 or BART.",
    inputs: [text("The library opens at nine.")],
    options: [
      { name: "src_lang", label: "From", type: "word", placeholder: "default" },
      { name: "tgt_lang", label: "To", type: "word", placeholder: "default" },
      truncation,
    ],
    rest: ({ text, ...parameters }) => ({ inputs: text, parameters }),
    rpc: "Translate",
    grpc: ({ text, ...parameters }) => ({ texts: [text], ...parameters }),
    draw: ([result]) => passage(result.translation_text),
  },
  {
    id: "feature-extraction",
    title: "Embed",
    summary: "Turns a text into a vector. With a second text, it also shows how alike the two are.",
    inputs: [text("Where is my card?"), secondText("My card has not arrived.", { optional: true })],
    options: [truncation],
    rest: ({ text, second, truncation }) => ({ inputs: second ? [text, second] : [text], truncate: truncation }),
    rpc: "Embed",
    grpc: ({ text, second, truncation }) => ({ texts: second ? [text, second] : [text], truncate: truncation }),
    draw: vectors,
  },
  {
    id: "rerank",
    needs: "text-classification",
    fits: (model) => model.labels.length === 1,
    title: "Rerank",
    summary: "Orders documents by how well they answer a query, with a cross-encoder.",
    inputs: [
      text("When did the library reopen?", { name: "query", label: "Query", rows: 1 }),
      { name: "documents", label: "Documents, one a line", type: "lines", value: ARTICLE.replaceAll(". ", ".\n") },
    ],
    options: [],
    path: "v1/rerank",
    rest: (values, model) => ({ model, ...values }),
    rpc: "Classify",
    grpc: ({ query, documents }) => ({
      texts: documents.map(() => query),
      text_pairs: documents,
      function_to_apply: "SCORE_FUNCTION_SIGMOID",
      truncation: strategyOf(true),
    }),
    draw: ({ results }, { documents }) =>
      bars(results.map(({ index, relevance_score }) => ({ label: documents[index], score: relevance_score }))),
  },
  {
    id: "next-sentence-prediction",
    title: "Next sentence",
    summary: "Says whether the second text follows the first.",
    inputs: [text("The man went to the store."), secondText("He bought a gallon of milk.")],
    options: [truncation],
    rest: ({ text, second, ...parameters }) => ({ inputs: { text, text_pair: second }, parameters }),
    rpc: "PredictNextSentence",
    grpc: ({ text, second, truncation }) => ({
      texts: [text],
      text_pairs: [second],
      truncation: strategyOf(truncation),
    }),
    draw: ([labels]) => bars(labels),
  },
];
