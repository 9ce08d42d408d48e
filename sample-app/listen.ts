import type { INestApplication } from '@nestjs/common';
import { type TcpOptions, Transport } from '@nestjs/microservices';

export const HOST = '127.0.0.1';

/** Serves HTTP on one port and messages on another. */
export async function listen(
  app: INestApplication,
  port: number,
  messagePort: number,
): Promise<void> {
  app.connectMicroservice<TcpOptions>({
    transport: Transport.TCP,
    options: { host: HOST, port: messagePort },
  });
  await app.listen(port, HOST);
  await app.startAllMicroservices();
}
