import { Controller } from '@nestjs/common';
import { MessagePattern, Payload } from '@nestjs/microservices';
import { ProcessOnce, WithLock } from 'nestjs-redis-lock';
import { type Payment, ShopService } from './shop.service.js';

@Controller()
export class PaymentsConsumer {
  constructor(private readonly shop: ShopService) {}

  /**
   * The classic recipe, to share keys with services that write it by hand: `lock:{id}` for 3 s, up to
   * 10 retries after 50 ms × the attempt, and `message:{id}` set to `processed` for 30 s.
   */
  @MessagePattern('payment.received')
  @WithLock('lock:<0.messageId>', {
    ttl: 3000,
    retry: { maxRetries: 10, baseDelay: 50, backoff: 'linear' },
  })
  @ProcessOnce({ scope: '', retention: 30_000, result: false })
  @WithLock('account:<0.account>')
  received(@Payload() payment: Payment): Promise<void> {
    return this.shop.credit(payment);
  }
}
