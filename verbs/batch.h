// The calls made for every batch of packets.

#include <stdbool.h>
#include <infiniband/verbs.h>

// These three mirror Go's Send, Recv and Completion, so that C works on the caller's slices
// in place. batch.go holds the layouts equal at compile time.
struct go_send {
	uint64_t id;
	uintptr_t buf, len, cap;
	uint32_t lkey;
	bool signaled, inlined;
};

struct go_recv {
	uint64_t id;
	uintptr_t buf, len, cap;
	uint32_t lkey;
};

struct go_completion {
	uint64_t id;
	uint32_t len, qpn;
	uint8_t status;
	bool has_grh;
	uint16_t source_lid;
	uint32_t source_qpn;
};

struct batch_result {
	size_t done;
	int error;
};

struct notification {
	struct ibv_cq *cq;
	int error;
};

// ah is NULL on a connected queue pair.
struct batch_result batch_post_send(struct ibv_qp *qp, const struct go_send *sends, size_t count,
				    struct ibv_ah *ah, uint32_t qpn, uint32_t qkey);
// One of qp and srq is NULL.
struct batch_result batch_post_recv(struct ibv_qp *qp, struct ibv_srq *srq,
				    const struct go_recv *recvs, size_t count);
struct batch_result batch_poll(struct ibv_cq *cq, struct go_completion *into, size_t room);
int batch_arm(struct ibv_cq *cq);
// A CQ's context is its count of notifications taken and not yet acknowledged.
struct notification batch_take(struct ibv_comp_channel *channel);
