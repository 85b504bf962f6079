save_checkpoint = load_checkpoint = save_16bit_model = None
