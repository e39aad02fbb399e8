// A request as the body that the server takes. `contents` holds each file in base64.

/** The server tells a file's type from its content, so every kind of file is sent alike. */
const filePart = ({ file, options }, base64) => ({ type: "file", file: { filename: file.name, ...options, file_data: base64 } });

function chatBody({ model, system, message, files, schema, options, later }, contents) {
  const parts = files.map((entry, index) => filePart(entry, contents[index]));
  const content = parts.length ? [...parts, ...(message ? [{ type: "text", text: message }] : [])] : message;
  return {
    model,
    messages: [...(system ? [{ role: "system", content: system }] : []), { role: "user", content }, ...later],
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
    ...options,
  };
}

function extractBody({ model, files, schema, options }, contents) {
  return { model, input: files.map((entry, index) => filePart(entry, contents[index])), schema, ...options, confidence: true };
}
