// Prints the command of an unpacked bundle as JSON, with its variables put in by mcpb's own code.
// Usage: node bundle_command.mjs BUNDLE FOLDER...
import { readFileSync } from "node:fs";
import { join, sep } from "node:path";
import { getMcpConfigForManifest } from "@anthropic-ai/mcpb";

const [extensionPath, ...folders] = process.argv.slice(2);
const { command, args } = await getMcpConfigForManifest({
  manifest: JSON.parse(readFileSync(join(extensionPath, "manifest.json"), "utf8")),
  extensionPath,
  systemDirs: {},
  userConfig: { folders },
  pathSeparator: sep,
});
console.log(JSON.stringify([command, ...args]));
