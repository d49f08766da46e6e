// This program calls the service through the types that openapi-typescript makes from its document.

import createClient from "openapi-fetch";
import type { components, paths } from "./opserve.js";

type Schemas = components["schemas"];

declare const process: { argv: string[] };
const client = createClient<paths, "application/json">({ baseUrl: process.argv[2] });

const input: Schemas["Tensor"] = { dtype: "float32", shape: [1, 2, 4], data: [[1, 5, 2, 0], [3, 4, 8, 6]] };
const pooled = await client.POST("/maxpool2d", { body: { input, kernel_size: 2 } });
const reply: Schemas["MaxPoolReply"] | undefined = pooled.data;

const refused = await client.POST("/maxpool2d", { body: { input, kernel_size: 2, padding: 9 } });
const shapes = await client.POST("/maxpool2d/shape", {
  body: { input: { dtype: "uint8", shape: [1, 8, 8] }, kernel_size: [2, 4] },
});
const piped = await client.POST("/pipeline", {
  body: {
    tensors: { x: input },
    steps: [
      { name: "mean", op: "avgpool2d", input: "x", kernel_size: 2 },
      { name: "twice", op: "multiply", input: "mean.output", other: 2 },
    ],
    outputs: ["twice.output"],
  },
});
const limit: number | undefined = (await client.GET("/limits")).data?.max_body_bytes;

// The types are strict enough to catch these mistakes. If they stop being so, the compiler reports these lines.
// @ts-expect-error: kernel_size is required.
const incomplete: Schemas["MaxPoolRequest"] = { input };
// @ts-expect-error: there is no such dtype.
const mistyped: Schemas["Tensor"] = { ...input, dtype: "float8" };

console.log(
  JSON.stringify({
    output: reply?.output.data,
    indices: reply?.indices?.data,
    refusal: [refused.error?.code, refused.error?.field],
    shape: shapes.data?.output.shape,
    piped: piped.data?.outputs["twice.output"].data,
    device: (await client.GET("/devices")).data?.devices[0].device,
    rank: (await client.GET("/operators")).data?.operators.find(({ name }) => name === "maxpool3d")?.rank,
    limit,
  }),
);
