// The server words its advice for a program. These put it in terms of the page's controls, or else the server's flags.

const SERVER_OPTIONS = "kv_cache_size|step_tokens|max_context|dtype|quantization|chat_template|trust_remote_code";
const asFlag = (_, verb, name, value) => `${verb} treadle serve's --${name.replaceAll("_", "-")}${value ? ` ${value}` : ""}`;

const ADVICE = [
  [/(?<=^|raise |lower )max_tokens(?= |$)/g, "Max tokens"],
  [/(?<=^|that )tool_choice(?= )/g, "Tool use"],
  [/^locale(?= )/, "Locale"],
  [/(; in place of thinking=False .*|, so thinking cannot be honoured)$/, "; set Thinking to auto"],
  [/give its password( with password= or --password)?/, "type its Password under the file's Options"],
  [/give its encoding/, "type its Encoding under the file's Options"],
  [/use --each document( or extract_each)?/, 'set Records to "per document"'],
  [/the password is wrong/, "the Password under the file's Options is wrong"],
  [/ask for some of them/, "choose some with Pages, under the file's Options"],
  [/ask for fewer/, "attach a shorter clip"],
  [/use generate\(\), an instruct model, or chat_template=/, "choose an instruct model, or restart the server with --chat-template"],
  [/load it with fallback=True/, "restart the server with --fallback"],
  [/give it a transcriber/, "restart the server with a --transcriber"],
  [/cannot be read without a reader/, "$&; restart the server with --reader auto"],
  [RegExp(`\\b(raise|lower|try|set|choose|with) (${SERVER_OPTIONS})\\b(?:=True|='(\\w+)')?`, "g"), asFlag],
];

const reworded = (message) => ADVICE.reduce((text, [pattern, words]) => text.replace(pattern, words), message);
