package fake

// ring is a first-in, first-out queue that allocates only to grow.
type ring[T any] struct {
	items     []T // the length is a power of two
	head, len int
}

func (r *ring[T]) at(i int) *T { return &r.items[(r.head+i)&(len(r.items)-1)] }

// extend appends a slot that still holds what it held last.
func (r *ring[T]) extend() *T {
	if r.len == len(r.items) {
		r.reserve(r.len + 1)
	}
	r.len++
	return r.at(r.len - 1)
}

func (r *ring[T]) reserve(n int) {
	size := 4
	for size < n {
		size *= 2
	}
	grown := make([]T, size)
	for i := range r.len {
		grown[i] = *r.at(i)
	}
	r.items, r.head = grown, 0
}

func (r *ring[T]) push(item T) { *r.extend() = item }

func (r *ring[T]) pop() T {
	item := *r.at(0)
	r.head++
	r.len--
	return item
}

// filter removes the items for which keep is false.
func (r *ring[T]) filter(keep func(*T) bool) {
	kept := 0
	for i := range r.len {
		if keep(r.at(i)) {
			*r.at(kept) = *r.at(i)
			kept++
		}
	}
	r.len = kept
}
