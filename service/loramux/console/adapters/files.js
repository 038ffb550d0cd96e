// Gathers what was dropped or chosen, and decides what of it to send. A file is `{path, file}`.

const CONFIG = "adapter_config.json";
const FUSION_CONFIG = "adapter_fusion_config.json";
const WEIGHTS = /^(adapter(_model)?\.safetensors|adapter_model\.bin|pytorch_adapter\.bin)$/;
const ARCHIVE = /\.(zip|tgz|tar(\.\w+)?)$/i;
// What systems leave in a folder, and what people put beside an archive.
const CLUTTER = /(^|\/)(\.|__MACOSX\/)|(^|\/)(Thumbs\.db|desktop\.ini|README[^/]*|LICENSE[^/]*)$|\.(md|sha256)$/i;
const NAMES_SENT = 200;

export function chosenFiles(input) {
  return Array.from(input.files, (file) => ({ path: file.webkitRelativePath || file.name, file }));
}

/** Call this during the drop event: the browser empties `transfer` afterwards. */
export async function droppedFiles(transfer) {
  const found = Array.from(transfer.items)
    .filter((item) => item.kind === "file")
    .map((item) => {
      const entry = item.webkitGetAsEntry();
      const file = item.getAsFile();
      return entry?.isDirectory ? filesUnder(entry) : [{ path: file.name, file }];
    });
  return (await Promise.all(found)).flat();
}

async function filesUnder(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ path: entry.fullPath.slice(1), file }];
  }
  if (entry.name === ".git") return [];
  const reader = entry.createReader();
  const files = [];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0) return files;
    files.push(...(await Promise.all(batch.map(filesUnder))).flat());
  }
}

/** A training folder also holds checkpoints, optimizer state and perhaps data, which stay on this machine. */
export function filesToSend(files, adapterFileNames) {
  if (files.length === 1 && !files[0].path.includes("/")) return files; // an archive
  const folderOf = ({ path }) => path.slice(0, path.lastIndexOf("/") + 1);
  const folders = files.filter(({ file }) => file.name === CONFIG).map(folderOf);
  const [top] = folders.sort((left, right) => left.length - right.length);
  const own = files.filter(({ path }) => path.startsWith(top) && adapterFileNames.includes(path.slice(top.length)));
  const isFusion = files.some(({ file }) => file.name === FUSION_CONFIG);
  if (!isFusion && folders.every((folder) => folder.startsWith(top)) && own.some(({ file }) => WEIGHTS.test(file.name))) {
    return own;
  }
  const content = files.filter(({ path }) => !CLUTTER.test(path.slice(path.indexOf("/") + 1)));
  if (content.length === 1 && ARCHIVE.test(content[0].path)) return content; // a folder that holds an archive
  // This is not one adapter. The server can say why from the names alone.
  const isOwn = ({ file }) => adapterFileNames.includes(file.name);
  return [...files.filter(isOwn), ...files.filter((each) => !isOwn(each))]
    .slice(0, NAMES_SENT)
    .map(({ path }) => ({ path, file: new Blob() }));
}

/** The folder's or the archive's name, as far as an adapter's name can hold it. Empty for loose files. */
export function suggestedName(files) {
  const [{ path }] = files;
  if (files.length > 1 && !path.includes("/")) return "";
  return path
    .split("/")[0]
    .replace(ARCHIVE, "")
    .replace(/[^A-Za-z0-9._-]+/g, "-")
    .replace(/^[._-]+/, "")
    .slice(0, 63);
}
