package uring

// The part of the kernel's interface that a Ring uses: see io_uring_setup(2) and io_uring_enter(2).

const (
	submissionSlots = 1
	completionSlots = 2 * submissionSlots

	featureSingleMmap = 1 << 0

	offsetRings       = 0
	offsetSubmissions = 0x10000000

	registerBuffers   = 0
	unregisterBuffers = 1

	enterGetEvents = 1 << 0

	opReadFixed  = 4
	opWriteFixed = 5
)

// params is struct io_uring_params. The fields of sq and cq are offsets in the rings' mapping.
type params struct {
	submissions, completions uint32
	_                        [3]uint32
	features                 uint32
	_                        [4]uint32
	sq                       struct {
		_, tail uint32
		_       [4]uint32
		array   uint32
		_       [3]uint32
	}
	cq struct {
		head, tail uint32
		_          [3]uint32
		entries    uint32
		_          [4]uint32
	}
}

// submission is struct io_uring_sqe. The file offset and the buffer's index stay zero.
type submission struct {
	op              uint8
	_               [3]uint8
	fd              int32
	_               uint64
	address         uint64
	length, ioFlags uint32
	_               [4]uint64
}

// completion is struct io_uring_cqe.
type completion struct {
	_      uint64
	result int32
	_      uint32
}
