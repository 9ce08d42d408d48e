import { spawn } from 'node:child_process';
import { existsSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { connect } from 'amqplib';
import { kill, owned } from '../../tools/processes.js';
import { freePort, until } from '../../tools/wait.js';

// The script on Debian's PATH insists on the system's own user and folders.
const SERVER = '/usr/lib/rabbitmq/bin/rabbitmq-server';

/** A broker of our own, with its own port mapper, on free loopback ports. */
export async function startRabbit() {
  if (!existsSync(SERVER))
    throw new Error('Install RabbitMQ with: sudo apt-get install rabbitmq-server');
  const dir = mkdtempSync(join(tmpdir(), 'redis-lock-rabbit-'));
  const [port, distribution, mapper] = [await freePort(), await freePort(), await freePort()];
  writeFileSync(
    join(dir, 'rabbitmq.conf'),
    `listeners.tcp.1 = 127.0.0.1:${port}\ndistribution.listener.interface = 127.0.0.1\n`,
  );
  const env = {
    PATH: process.env.PATH,
    HOME: dir,
    LANG: 'C.UTF-8',
    ERL_EPMD_PORT: `${mapper}`,
    RABBITMQ_NODENAME: `test${port}@localhost`,
    RABBITMQ_DIST_PORT: `${distribution}`,
    RABBITMQ_CONFIG_FILE: join(dir, 'rabbitmq.conf'),
    RABBITMQ_CONF_ENV_FILE: join(dir, 'none'),
    RABBITMQ_ENABLED_PLUGINS_FILE: join(dir, 'plugins'),
    RABBITMQ_MNESIA_BASE: dir,
    RABBITMQ_LOG_BASE: dir,
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: '-start_epmd false',
  };
  const epmd = owned(spawn('epmd', ['-address', '127.0.0.1'], { env, stdio: 'ignore' }));
  // In a process group of its own, since the script starts the broker as a child.
  const broker = owned(spawn(SERVER, { env, cwd: dir, stdio: 'ignore', detached: true }));
  const killBroker = () => process.kill(-Number(broker.pid), 'SIGKILL');
  const url = `amqp://127.0.0.1:${port}`;
  const connection = await until(() => connect(url), 100_000).catch((error) => {
    killBroker();
    throw error;
  });
  return {
    url,
    channel: await connection.createConfirmChannel(),
    async stop() {
      await connection.close();
      killBroker();
      await kill(epmd);
      rmSync(dir, { recursive: true, maxRetries: 5 });
    },
  };
}
