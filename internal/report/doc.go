// Package report holds what the daemon says about itself: counters in stats, the answer to
// `ipoibd status` in status, the build's name in version, and in printable the escaping that
// keeps a peer's text from acting on a terminal.
package report
