// Runs the four tasks over gRPC, with code generated from protos/. ../README.md has the commands.

import { parseArgs } from "node:util";

import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";

import { InferenceService } from "./generated/loramux/v1/inference_pb.js";

const { values: args } = parseArgs({
  options: {
    address: { type: "string", default: "localhost:8001" },
    filler: { type: "string", default: "bert" },
    classifier: { type: "string", default: "banking77" },
    tagger: { type: "string", default: "entities" },
    writer: { type: "string", default: "smollm" },
  },
});

const client = createClient(InferenceService, createGrpcTransport({ baseUrl: `http://${args.address}` }));
const options = { headers: { authorization: `Bearer ${process.env.LORAMUX_KEY ?? "none"}` }, timeoutMs: 60_000 };

const filled = await client.fillMask({ model: args.filler, texts: ["Paris is the [MASK] of France."] }, options);
console.log("Mask:", filled.results[0].masks[0].candidates[0].tokenStr);

const classified = await client.classify({ model: args.classifier, texts: ["My card has not arrived."] }, options);
console.log("Label:", classified.results[0].labels[0].label);

const tagged = await client.tagTokens({ model: args.tagger, texts: ["Ada Lovelace lived in London."] }, options);
console.log("Entities:", JSON.stringify(tagged.results[0].entities.map((entity) => [entity.word, entity.entityGroup])));

process.stdout.write("Text:");
const request = { model: args.writer, prompt: "Once upon a time", maxNewTokens: 20 };
for await (const message of client.generateStream(request, options)) {
  process.stdout.write(message.results.map((result) => result.text).join(""));
}
console.log();
