{model: {embedding_size: 4}, data_augmentation: {image_size: 32}}
