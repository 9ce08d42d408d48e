import { Module } from '@nestjs/common';
import { ConfigModule, ConfigService } from '@nestjs/config';
import { TerminusModule } from '@nestjs/terminus';
import { RedisLockModule } from 'nestjs-redis-lock';
import { LockTelemetryModule } from 'nestjs-redis-lock/opentelemetry';
import { Database } from './database.js';
import { OperationsController } from './operations.controller.js';
import { PaymentsConsumer } from './payments.consumer.js';
import { ShopController } from './shop.controller.js';
import { ShopService } from './shop.service.js';

@Module({
  imports: [
    ConfigModule.forRoot({ isGlobal: true }),
    RedisLockModule.forRootAsync({
      inject: [ConfigService],
      // A real service would use getOrThrow: replicas on the embedded store do not see each other.
      useFactory: (config: ConfigService) => ({
        redis: config.get<string>('REDIS_URL') || 'memory',
        name: 'shop',
      }),
    }),
    LockTelemetryModule,
    TerminusModule,
  ],
  controllers: [ShopController, PaymentsConsumer, OperationsController],
  providers: [ShopService, Database],
  exports: [ShopService],
})
export class AppModule {}
