import { execFileSync, spawnSync } from 'node:child_process';
import { globSync, mkdirSync, mkdtempSync, renameSync, rmSync } from 'node:fs';
import { delimiter, join } from 'node:path';

const CACHE = join(import.meta.dirname, '..', '.cache');
const UNPACKED = join(CACHE, 'redis');

export interface RedisBinary {
  path: string;
  env: NodeJS.ProcessEnv;
}

let found: RedisBinary | undefined;

/** A server from PATH, or else the system's package, unpacked into `.cache` without root. */
export function redisBinary(): RedisBinary {
  found ??= [onPath('redis-server'), onPath('valkey-server'), unpacked()].find(works);
  if (found) return found;
  try {
    download();
  } catch {
    // No apt, or no network: the line below is the remedy for both.
  }
  found = [unpacked()].find(works);
  if (found) return found;
  throw new Error(`No Redis 7 or later was found. Install one with: ${installCommand()}`);
}

function onPath(path: string): RedisBinary {
  return { path, env: process.env };
}

function unpacked(): RedisBinary {
  const libraries = globSync(join(UNPACKED, '{usr/,}lib/*-linux-*'));
  const env = { ...process.env, LD_LIBRARY_PATH: libraries.join(delimiter) };
  return { path: join(UNPACKED, 'usr/bin/redis-server'), env };
}

function works({ path, env }: RedisBinary): boolean {
  const { stdout } = spawnSync(path, ['--version'], { env, encoding: 'utf8' });
  return Number(/v=(\d+)/.exec(stdout ?? '')?.[1]) >= 7;
}

function download(): void {
  mkdirSync(CACHE, { recursive: true });
  const work = mkdtempSync(join(CACHE, 'download-'));
  try {
    mkdirSync(join(work, 'lists/partial'), { recursive: true });
    const ownState = [
      `Dir::State::Lists=${work}/lists`,
      `Dir::Cache=${work}`,
      'Debug::NoLocking=1',
    ];
    const apt = (program: string, ...args: string[]): string =>
      execFileSync(program, [...ownState.flatMap((option) => ['-o', option]), ...args], {
        cwd: work,
        encoding: 'utf8',
        stdio: 'pipe',
      });
    apt('apt-get', 'update');
    // The dry run names the libraries that this system lacks.
    const plan = apt('apt-get', 'install', '--simulate', '--no-install-recommends', 'redis-server');
    const libraries = plan.match(/(?<=^Inst )lib\S+/gm) ?? [];
    apt('apt-get', 'download', 'redis-server', 'redis-tools', ...libraries);
    for (const file of globSync(join(work, '*.deb'))) {
      execFileSync('dpkg', ['-x', file, join(work, 'root')]);
    }
    rmSync(UNPACKED, { recursive: true, force: true });
    renameSync(join(work, 'root'), UNPACKED);
  } finally {
    rmSync(work, { recursive: true, force: true });
  }
}

function installCommand(): string {
  const commands = {
    brew: 'brew install redis',
    dnf: 'sudo dnf install valkey',
    apk: 'sudo apk add redis',
    pacman: 'sudo pacman -S valkey',
  };
  const known = Object.entries(commands).find(([name]) => !spawnSync(name, ['--version']).error);
  return known?.[1] ?? 'sudo apt-get install redis-server';
}
