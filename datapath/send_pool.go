package datapath

// messagesPerSlot is how many messages a worker can have for each of its send slots.
const messagesPerSlot = 64

// sendBuffer is a send slot. One message has it, or several small ones of one send queue.
type sendBuffer struct {
	bytes []byte
	users int
}

// stock is things that send queues compete for. A quarter is kept for what each is assured of, and
// of the rest one holds at most twice what is free. So a healthy peer finds room beside many
// stuck ones.
type stock[T any] struct {
	free    []*T // a stack, so that those in use stay in cache
	reserve int
}

// share is a queue's part of a stock.
type share struct{ held, assured int }

func newStock[T any](items []T) stock[T] {
	s := stock[T]{free: make([]*T, len(items)), reserve: len(items) / 4}
	for i := range items {
		s.free[i] = &items[i]
	}
	return s
}

// allows reports whether a share may grow by n.
func (s *stock[T]) allows(to share, n int) bool {
	held, free := to.held+n-1, len(s.free)-(n-1) // before the last of them
	return n == 0 || held < 2*(free-s.reserve) || held < to.assured && free > 0
}

func (s *stock[T]) plentiful() bool { return len(s.free) > s.reserve }

func (s *stock[T]) take(to *share) *T {
	to.held++
	item := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	return item
}

func (s *stock[T]) put(from *share, item *T) {
	from.held--
	s.free = append(s.free, item)
}

// sendPool is a worker's send slots and messages. One slot, the landing, is always kept to read into.
type sendPool struct {
	*half
	buffers  stock[sendBuffer]
	messages stock[message]
	landing  *sendBuffer
}

func newSendPool(h *half) sendPool {
	plan := h.path.plan
	buffers, messages := make([]sendBuffer, plan.SendSlots), make([]message, plan.SendSlots*messagesPerSlot)
	for i := range buffers {
		buffers[i].bytes = h.path.arena.slot(plan.firstSendSlot(h.worker.number) + slot(i))
	}
	for i := range messages {
		messages[i].number = slot(i)
	}
	p := sendPool{half: h, buffers: newStock(buffers), messages: newStock(messages)}
	p.landing = p.buffers.take(&share{})
	return p
}

// landed reports whether a packet lies where it was read.
func (p *sendPool) landed(bytes []byte) bool { return &bytes[0] == &p.landing.bytes[packetAt] }

func (p *sendPool) exhausted() bool { return len(p.buffers.free) == 0 || len(p.messages.free) == 0 }

func (p *sendPool) slotsInUse() int { return p.path.plan.SendSlots - 1 - len(p.buffers.free) }
