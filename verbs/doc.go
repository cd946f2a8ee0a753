// Package verbs binds the part of libibverbs that ipoibd calls.
package verbs
